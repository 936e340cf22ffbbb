import os

from ranks import LOOPBACK

os.environ.update(LOOPBACK)
