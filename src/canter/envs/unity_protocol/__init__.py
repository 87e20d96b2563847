"""ML-Agents' messages, which a Unity player sends and a `.demo` file stores."""
