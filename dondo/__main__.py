"""`python -m dondo`, which is also what `accelerate launch -m dondo train` runs."""

from dondo.cli import main

if __name__ == "__main__":
    main()
