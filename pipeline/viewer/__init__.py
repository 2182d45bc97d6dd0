"""`seamfree view`: a server on loopback, and the page in `static` that shows a result, corrects it and trains again.

The page places everything in level-0 pixels of the uncropped input. Only `training` loads numba and scikit-learn.
"""
