"""Every viper kernel of the model path. docs/internals/numerics.md gives the arithmetic and its bounds.

A wide vector is int32 words; its exponent is the caller's to keep. A packed vector is int16 words and
then its exponent. Rows are uint16 words, each a value plus 32768.

Three habits follow from how viper compiles:
- Only the first two arguments live in registers. So `i` brings the count and then counts down, and `v`
  brings a number and then holds the element in hand.
- A chain of operators that runs strictly left to right spills nothing.
- A word has 32 `spare` bits on x64 and none on a board. `<< spare >> spare` gives a loaded int32 its sign.

`flock.tier` adds the module `language`, on every board but a deployed classifier's, and `narrow_weights`
once a plan has such weights.
"""

from flock.kernels import products, sequencer, vectors  # noqa: F401
