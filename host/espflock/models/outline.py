from espflock.models.model import adapter_of  # TRANSITION

__all__ = ["adapter_of"]
