"""Images and videos: finding, measuring, decoding and preprocessing them."""
