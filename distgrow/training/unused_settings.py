"""The warning that a setting which the user gave has no effect on their run."""

from collections.abc import Iterable, Mapping

from distgrow.config import Settings
from distgrow.messages import logger


def warn_of_unused(
    settings: Settings,
    unused: Mapping[str, Iterable[str]],
    choices: Mapping[str, object],
    earlier: Iterable[Settings | None],
) -> None:
    """Name, in one warning, those of the `unused` settings whose values the user has chosen.

    `unused` maps a reason, such as "on a reranker", to its keys. A value is not the user's choice if it is
    the default, or among the `choices` for `auto`, or that of an `earlier` run that this one goes on from.
    """
    values = settings.flat()
    not_chosen = [Settings().flat(), choices]
    not_chosen += [other.flat() for other in earlier if other is not None]

    def is_chosen(key: str) -> bool:
        return all(source[key] != values[key] for source in not_chosen if key in source)

    sentences = []
    for reason, keys in unused.items():
        chosen = [key for key in keys if is_chosen(key)]
        if chosen:
            verb = "has" if len(chosen) == 1 else "have"
            sentences.append(f"{', '.join(chosen)} {verb} no effect {reason}.")
    if sentences:
        logger.warning("%s", " ".join(sentences))
