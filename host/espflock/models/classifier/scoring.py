from espflock.models.classifier.quantised import answers, float_logits  # TRANSITION

__all__ = ["answers", "float_logits"]
