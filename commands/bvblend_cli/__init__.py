"""The `bvblend` command. It parses, calls the library and prints; it has no logic of its own."""
