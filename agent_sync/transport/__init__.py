"""HTTP that can be hung up, written once for every provider."""
