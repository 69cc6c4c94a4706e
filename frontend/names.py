"""Distinct names for a file's layers and tensors."""

from collections import Counter


class Names:
    """Hands out names that are all different, and as near as can be to those asked for."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        name = wanted
        while self._uses[name]:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name
