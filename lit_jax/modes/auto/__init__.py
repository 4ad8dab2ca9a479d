"""--config=auto: the best model for the user's pairs that can be found in a given time.

search.py       the search from start to end, and which methods are worth trying
methods.py      what can be tried, each as a recipe with its changes
stores.py       the data, and which stores to fill
embedding.py    fills them for as long as the time allows
validation.py   scores a method's candidates by cross-validation
choice.py       which candidate wins
winner.py       fits it again on everything
results.py      what the user is told
"""

from lit_jax.modes.auto.search import train

__all__ = ["train"]
