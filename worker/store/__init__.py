"""Redis: key names, the Lua scripts and their callers."""
