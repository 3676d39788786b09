"""Texts on which tokenizers are compared with one another, and with a model."""

STORY = (
    "Once upon a time there was a little boy who lived with his mother in a small house near the wood. "
    'One day he saw a bird in the garden, and he said, "Will you come and play with me?" '
    "The bird looked at him, but it did not want to come down. So he went home and told his mother, "
    "and she gave him some bread for it. After that they were good friends, and they were very happy."
)
ORDINARY_TEXT = f"{STORY} It's 12:45 on day 2031; we'll need 7.5 more, won't we? YES! Well-known... ok"
# Where tokenizers that tidy their input differ from those that do not.
UNTIDY_TEXT = "  two  spaces,\ta tab,\na new line, \ufb01ne caf\u00e9 \u2026 "
