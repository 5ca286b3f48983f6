"""The one loop. Start reading at `loop.py`."""
