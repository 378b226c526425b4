cmake_minimum_required(VERSION 3.20)
project(jaxdnn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(package_folder package variable)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${package}; print(${package}.__path__[0], end='')"
    OUTPUT_VARIABLE folder COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

package_folder(nanobind NANOBIND_FOLDER)
package_folder(jaxlib JAXLIB_FOLDER)
find_package(nanobind CONFIG REQUIRED PATHS "${NANOBIND_FOLDER}/cmake" NO_DEFAULT_PATH)

# A top-level module, so that a checkout's `jaxdnn/` finds it wherever it was installed.
nanobind_add_module(_jaxdnn NOMINSIZE ffi/module.cc ffi/cuda_driver.cc ffi/gpu_handler.cc)
target_include_directories(_jaxdnn PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(_jaxdnn SYSTEM PRIVATE "${JAXLIB_FOLDER}/include")
target_link_libraries(_jaxdnn PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _jaxdnn LIBRARY DESTINATION .)
