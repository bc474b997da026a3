from gfjax.progress import Progress  # noqa: F401
