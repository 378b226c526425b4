"""Labels photographs with a pretrained ResNet-50 in plain Flax, under `jaxdnn.fuse`.

Needs the `classify` extra. The first run downloads 100 MB from the Hugging Face hub.
"""

import argparse
import json
import pathlib
import statistics
import sys
import time

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxdnn

WEIGHTS = "timm/resnet50.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # the same ImageNet classes, which timm's files do not name
# How the weights expect their input.
SIZE, CROP = 224, 0.95
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# The logits' relative error. GPUs multiply float32 in TF32 by default.
TOLERANCE = 1e-4 if jax.default_backend() == "cpu" else 1e-2


class ResNet50(nn.Module):
    """Its layers have the checkpoint's names."""

    @nn.compact
    def __call__(self, x):
        def unit(x, conv_name, norm_name, channels, size=1, stride=1):
            conv = nn.Conv(
                channels, (size, size), stride, size // 2, use_bias=False, name=conv_name
            )
            return nn.BatchNorm(use_running_average=True, name=norm_name)(conv(x))

        x = nn.relu(unit(x, "conv1", "bn1", 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate((3, 4, 6, 3)):
            width = 64 << stage
            for block in range(depth):
                at = f"layer{stage + 1}.{block}."
                stride = 2 if stage > 0 and block == 0 else 1
                y = nn.relu(unit(x, at + "conv1", at + "bn1", width))
                y = nn.relu(unit(y, at + "conv2", at + "bn2", width, 3, stride))
                y = unit(y, at + "conv3", at + "bn3", 4 * width)
                if block == 0:
                    x = unit(x, at + "downsample.0", at + "downsample.1", 4 * width, 1, stride)
                x = nn.relu(x + y)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def load_variables():
    variables = {}
    for key, array in load_file(hf_hub_download(WEIGHTS, "model.safetensors")).items():
        layer, _, name = key.rpartition(".")
        if name.startswith("running_"):
            variables["batch_stats", layer, name.removeprefix("running_")] = array
        elif name == "weight" and array.ndim > 1:  # (out, in, ...) becomes (..., in, out)
            variables["params", layer, "kernel"] = np.moveaxis(array, (1, 0), (-2, -1))
        elif name in ("weight", "bias"):
            variables["params", layer, "scale" if name == "weight" else name] = array
    return unflatten_dict(variables)


def load_class_names():
    config = json.loads(pathlib.Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())
    return {int(index): names.split(",")[0] for index, names in config["id2label"].items()}


def load_photo(path):
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
    except OSError as error:
        sys.exit(f"Cannot read {path} as an image: {error}")
    side = int(SIZE / CROP)
    square = np.float32(ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC))
    centre = slice((side - SIZE) // 2, (side + SIZE) // 2)
    return (square[centre, centre] / 255 - MEAN) / STD


def result_and_milliseconds(function, *args):
    result = np.asarray(function(*args))  # compiles
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        function(*args).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return result, 1e3 * statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    photos = parser.parse_args().photos
    images = np.stack([load_photo(path) for path in photos])
    args = jax.device_put((load_variables(), images))
    names = load_class_names()

    apply = ResNet50().apply
    logits, ours = result_and_milliseconds(jax.jit(jaxdnn.fuse(apply)), *args)
    for path, chances in zip(photos, np.asarray(jax.nn.softmax(logits)), strict=True):
        best = [f"{names[index]} {chances[index]:.0%}" for index in np.argsort(-chances)[:3]]
        print(f"{path}: {', '.join(best)}", flush=True)

    expected, stock = result_and_milliseconds(jax.jit(apply), *args)
    error = jaxdnn.testing.relative_error(logits, expected)
    device = jax.devices()[0].device_kind
    print(
        f"On {device}, the batch takes {ours:.1f} ms with jaxdnn and {stock:.1f} ms in stock JAX."
    )
    print(f"The logits differ by {error:.1e} of their norm.")
    if not error <= TOLERANCE:
        sys.exit(f"They should differ by at most {TOLERANCE:.0e}.")


if __name__ == "__main__":
    main()
