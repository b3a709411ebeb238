"""The two kinds of failure: those a person must mend, and those that waiting may mend."""


class UserError(Exception):
    """Trying again will not help. The message says what was wrong, where, and what to do."""


class UnavailableError(Exception):
    """A server cannot do the work now. The same work may succeed later."""
