"""A plant's model, as a function of the shared model, the plant's labelled photos and its choices.

`model.py` is that function. A round (`versions.py`), `feedback learn` (`learning.py`) and `calibrate`
(`calibration.py`) each change one of its inputs and call it, so none can undo another.
"""
