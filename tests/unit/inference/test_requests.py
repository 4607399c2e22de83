from pathlib import Path

from odet.inference.requests import image_files


def test_images_are_named_from_their_common_parent_and_count_once():
    names = "a/1.jpg a/deep/2.PNG a/.3.jpg a/.hidden/4.jpg a/5.txt a/drawn/6.jpg b/7.jpg"
    for file in (Path("photos", name) for name in names.split()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    given = [Path("photos/a"), Path("photos/b/7.jpg"), Path("photos/a/deep/../1.jpg")]
    found = image_files(given, skipped_folder=Path("photos/a/drawn"))
    assert list(found.values()) == ["a/1.jpg", "a/deep/2.PNG", "b/7.jpg"]
    assert all(file.is_file() for file in found)


def test_a_pattern_matches_images_and_videos_unless_a_file_has_that_name():
    for name in ("a/1.jpg", "a/deep/2.MP4", "a/3.txt", "a/drawn/1.jpg", "a/[1].jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    found = image_files([Path("a/**/*")], skipped_folder=Path("a/drawn"))
    assert list(found.values()) == ["1.jpg", "[1].jpg", "deep/2.MP4"]
    assert list(image_files([Path("a/[1].jpg")])) == [Path("a/[1].jpg")]
