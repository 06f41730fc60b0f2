"""Progress bars."""

from tqdm import tqdm


def create_progress_bar(is_visible: bool, title: str, total: int, unit: str, completed: int = 0) -> tqdm:
    return tqdm(desc=title, total=total, initial=completed, unit=unit, leave=False, disable=not is_visible)
