"""Why a run failed or stands still. All of it is pure."""
