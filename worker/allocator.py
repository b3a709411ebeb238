"""A hint to the C library's allocator."""


def reuse_blocks_up_to(size: int) -> None:
    """Once it has freed a block this large, glibc keeps smaller ones for reuse (see mallopt(3)).

    Until then it maps new pages for every large array. That costs ingest a fifth of its CPU, and makes a
    choice among thousands of arms four times slower.
    """
    bytes(size)
