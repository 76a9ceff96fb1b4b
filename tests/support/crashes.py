"""Decoder libraries with a fatal bug, which any file that ends in a mark sets off."""

CRASH, SPIN, DEADLOCK = b"\n%crash", b"\n%spin", b"\n%deadlock"

# As sitecustomize.py on the path, it reaches every Python that starts.
SABOTAGE = f"""
import os, signal, threading
import av, pypdfium2
from PIL import TiffImagePlugin

def sabotaged(function, position):
    def call(*args, **options):
        if hasattr(file := args[position], "seek"):
            start, content = file.tell(), file.read()
            file.seek(start)
            if content.endswith({CRASH}):
                os.kill(os.getpid(), signal.SIGSEGV)
            if content.endswith({DEADLOCK}):
                threading.Event().wait()
            while content.endswith({SPIN}):
                pass
        return function(*args, **options)
    return call

av.open = sabotaged(av.open, 0)
pypdfium2.PdfDocument.__init__ = sabotaged(pypdfium2.PdfDocument.__init__, 1)
TiffImagePlugin.TiffImageFile.__init__ = sabotaged(TiffImagePlugin.TiffImageFile.__init__, 1)
"""
