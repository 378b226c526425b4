"""Other libraries' names for the graph API."""

from jaxdnn.compat import cudnn as cudnn
