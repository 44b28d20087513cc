"""What the doctor, backups, archives and salvage share."""
