"""How each criterion turns a method's backups into proven bounds."""
