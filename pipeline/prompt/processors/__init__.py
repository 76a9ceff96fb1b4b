"""From pictures and sounds to what each family's encoders take."""
