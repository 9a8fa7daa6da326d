"""Agreement between ranks through the c10d store. No collective is ever run here."""

from asyncckpt.ranks.calls import Call
from asyncckpt.ranks.meeting import Meeting, Patience, invitation_key

__all__ = ["Call", "Meeting", "Patience", "invitation_key"]
