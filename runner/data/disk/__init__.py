"""Archives, array files and image folders, and the cache that they are unpacked into."""
