"""Unique names from hints."""


class Names:
    def __init__(self) -> None:
        self.taken: dict[str, int] = {}

    def claim(self, hint: str) -> str:
        """The hint itself if it is free, else the hint with a number."""
        name = hint
        while name in self.taken:
            self.taken[hint] += 1
            name = f"{hint}_{self.taken[hint]}"
        self.taken[name] = 0
        return name
