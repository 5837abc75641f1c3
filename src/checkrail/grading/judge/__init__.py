"""A model's opinion of a run, held to the spans that it cites."""

from checkrail.grading.judge.calibration import Calibration, calibrate
from checkrail.grading.judge.chat import chat_model
from checkrail.grading.judge.judging import Judge
from checkrail.grading.judge.rubric import Rubric
from checkrail.grading.judge.verdicts import Verdict

__all__ = ["Calibration", "Judge", "Rubric", "Verdict", "calibrate", "chat_model"]
