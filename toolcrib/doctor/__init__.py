"""The checks of `toolcrib doctor`, and the client configurations of `toolcrib config`."""
