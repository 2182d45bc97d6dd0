"""What the fork server of the chaos test imports."""

from tests.support import chaos

chaos.warm_up()
