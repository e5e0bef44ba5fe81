"""What a request to `/recommend` may ask, and what it gets."""

import math
from typing import Annotated, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, model_validator

from distgrow.options.commands import DEFAULT_K

MOST_USERS = 1000
MOST_K = 1000
MOST_ITEMS = 100_000
_ITEMS_PER_COST = 50  # a list counts once for each so many of its items
_COST_OF_OWN_CANDIDATES = 16  # such a request cannot share its search with others

Id = StrictInt | StrictStr
Items = Annotated[list[Id], Field(max_length=MOST_ITEMS)]


class RecommendRequest(BaseModel):
    """The body or the query of one HTTP request."""

    model_config = ConfigDict(extra="forbid")

    user: Id | None = None
    users: Annotated[list[Id], Field(min_length=1, max_length=MOST_USERS)] | None = None
    history: Items | None = None  # oldest first
    k: Annotated[int, Field(ge=1, le=MOST_K)] = DEFAULT_K
    items: Items | None = None
    exclude: Items | None = None
    keep_seen: bool | None = None

    @model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        given = [subject for subject in (self.user, self.users, self.history) if subject is not None]
        if len(given) != 1:
            raise ValueError("give exactly one of user, users and history")
        return self

    @property
    def user_ids(self) -> list[int | str]:
        """Empty for a request with a history."""
        if self.user is not None:
            return [self.user]
        return self.users or []

    @property
    def list_count(self) -> int:
        return len(self.users) if self.users else 1

    @property
    def cost(self) -> int:
        """The work that it asks for, where one short list is 1."""
        cost = self.list_count * math.ceil(self.k / _ITEMS_PER_COST)
        if self.items is not None or self.exclude is not None:
            cost += _COST_OF_OWN_CANDIDATES
        return cost


class OneList(TypedDict):
    """The answer for `user` or `history`."""

    items: list[int | str]
    scores: list[float]
    popular: bool


class ManyLists(TypedDict):
    """The answer for `users`."""

    lists: list[OneList]


Answer = OneList | ManyLists
