"""Flag declarations and each command's config. Nothing here imports torch or NumPy."""
