"""hipDNN's two stored forms of a graph, JSON and FlatBuffers."""
