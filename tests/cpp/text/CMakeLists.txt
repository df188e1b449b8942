add_subdirectory(bpe)
add_subdirectory(jinja)
add_subdirectory(data)
