"""The mathematics. numpy only: no I/O, no clock."""
