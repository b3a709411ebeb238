import time

_TRUTHY = object()


def eventually(probe, equals=_TRUTHY, *, timeout=60.0, ignoring=()):
    """Calls `probe` until it returns something true (or equal to `equals`), and returns that.

    A failed assertion inside it, or an exception in `ignoring`, means "not yet".
    """
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        try:
            value = probe()
        except (AssertionError, *ignoring):
            if time.monotonic() > deadline:
                raise
        else:
            if value if equals is _TRUTHY else value == equals:
                return value
            if time.monotonic() > deadline:
                wanted = "" if equals is _TRUTHY else f", not {equals!r}"
                raise AssertionError(f"after {timeout} s it is still {value!r}{wanted}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
