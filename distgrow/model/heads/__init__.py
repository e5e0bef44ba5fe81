"""The heads, which turn user vectors into a loss and into distributions over the catalog."""

from distgrow.model.heads.base import Head
from distgrow.model.heads.ratio import RatioHead
from distgrow.model.heads.softmax import HierarchicalSoftmaxHead

# By the value of the setting `model.head`.
HEADS: dict[str, type[Head]] = {"consistent": HierarchicalSoftmaxHead, "ratio": RatioHead}
