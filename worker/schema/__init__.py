"""Events, requests and definitions as typed structs, with their limits."""
