"""`make release`: the last commit as files that anyone can rebuild byte for byte."""


class ReleaseError(Exception):
    """Something that whoever makes the release can put right."""
