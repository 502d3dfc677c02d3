"""A window that shows frames at the speed of the simulated world."""

import os
import sys
import time

import pygame
from PIL import Image

from roving import UsageError

_UNSEEN_DRIVERS = "dummy", "offscreen"
_LONGEST_GAP_SECONDS = 0.1


class Window:
    """The window of `roving eval --watch`."""

    def __init__(self, title: str) -> None:
        """Refuse at once where there is no display. The window opens with the first frame."""
        self._title = title
        self._origin: float | None = None
        self._last_shown = 0.0
        self.is_closed = False
        if sys.platform == "linux" and not os.environ.get("WAYLAND_DISPLAY"):
            if not os.environ.get("DISPLAY"):
                raise _no_display("DISPLAY is not set")
            os.environ.setdefault("SDL_VIDEODRIVER", "x11")
            # Or SDL would draw through a GL library too, and perhaps not through MuJoCo's.
            os.environ.setdefault("SDL_FRAMEBUFFER_ACCELERATION", "0")
        try:
            pygame.display.init()
        except pygame.error as error:
            raise _no_display(str(error)) from None
        if (driver := pygame.display.get_driver()) in _UNSEEN_DRIVERS:
            raise _no_display(f"SDL has only its {driver} driver")

    def is_behind(self, seconds: float) -> bool:
        """Whether to skip the frame for this moment, since drawing is slower than the world."""
        now = time.monotonic()
        is_late = self._origin is not None and now > self._origin + seconds
        return is_late and now - self._last_shown < _LONGEST_GAP_SECONDS

    def show(self, image: Image.Image, seconds: float) -> None:
        # An environment that draws with pygame shuts the display when it is closed.
        screen = pygame.display.get_surface() if pygame.display.get_init() else None
        if screen is None:
            pygame.display.init()
            pygame.display.set_caption(self._title)
            screen = pygame.display.set_mode(image.size)
        if self._origin is None:
            self._origin = time.monotonic() - seconds
        time.sleep(max(0, self._origin + seconds - time.monotonic()))
        frame = pygame.image.frombuffer(image.tobytes(), image.size, "RGB")
        screen.blit(frame, (0, 0))
        pygame.display.flip()
        self._last_shown = time.monotonic()
        for event in pygame.event.get():
            is_escape = event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
            self.is_closed |= is_escape or event.type == pygame.QUIT

    def close(self) -> None:
        pygame.display.quit()


def _no_display(evidence: str) -> UsageError:
    return UsageError(
        f"--watch found no display ({evidence}). Write a file instead, with --video policy.mp4."
    )
