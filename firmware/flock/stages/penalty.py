"""The steps of the head's repetition penalty. Only a plan that has one imports them."""

from flock.stages.records import compiled, int32

if False:
    from flock.stages.token import Token
    from flockcore.formats import Buffer


@compiled
def lower_repeated(token: "Token", first: int, rows: int, history: "Buffer", penalty: int):
    """Divides each logit by the penalty, or multiplies a negative one. Both round down."""
    scores, at = token.out, token.position
    while at >= 0:
        row = int32(history)[at] - first
        at -= 1
        if 0 <= row < rows:
            score = int32(scores)[row]
            if score < 0:
                int32(scores)[row] = (score >> 12) * penalty + ((score & 4095) * penalty >> 12)
            else:
                whole = score // penalty
                int32(scores)[row] = (whole << 12) + (score - whole * penalty << 12) // penalty
