"""The shipped recipes and overlays; reach them with `importlib.resources.files`."""
