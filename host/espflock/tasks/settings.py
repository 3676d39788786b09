from espflock.settings import Settings as Settings
