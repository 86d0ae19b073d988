"""Channel shuffle, the pixel shuffles and cat + shuffle."""
