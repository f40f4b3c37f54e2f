"""The emulator's exceptions. Commands import this module without loading the emulator."""


class StartupError(Exception):
    """The host cannot start. The message is ready to show to the app's author."""


class FunctionError(Exception):
    """A function raised, or returned an invalid value. The cause has been logged."""
