"""Turn other tools' records into runs. A record that can't be read raises ValueError."""
