"""What the lessons import. Users keep their copies of the lessons, so these names stay as they are."""

from workbench.teaching.course import census, check, fashion_mnist, keep, score, sms_spam, start

__all__ = ["census", "check", "fashion_mnist", "keep", "score", "sms_spam", "start"]
