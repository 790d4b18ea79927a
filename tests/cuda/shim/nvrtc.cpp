// A stand-in for NVRTC: it compiles the kernels for the host, and gives the library's path in place of a cubin.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>

struct Program {
    std::string source, library, log;
};

static std::string read(const std::string &path) {
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

static int give_size(const std::string &text, size_t *size) { return *size = text.size() + 1, 0; }
static int give(const std::string &text, char *out) { return strcpy(out, text.c_str()), 0; }

extern "C" {

int nvrtcVersion(int *major, int *minor) { return *major = *minor = 0; }

int nvrtcCreateProgram(Program **program, const char *source, const char *, int, const char **, const char **) {
    return *program = new Program{source, "", ""}, 0;
}

int nvrtcCompileProgram(Program *program, int, const char **) {
    // These flags make GCC call a hook in counts.h before each load.
    const std::string hooks = !getenv("SHIM_COUNTS") ? "" : " -fsanitize=kernel-address --param asan-instrument-writes=0 "
        "--param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 --param asan-globals=0 ";
    std::string all = program->source + hooks;
    for (const char *header : {"builtins", "copies", "counts", "fibers", "instructions", "kernel", "tensor_cores", "threads"}) {
        all += read(SHIM "/" + std::string(header) + ".h");
    }
    const std::string stem = CACHE "/kernels-" + std::to_string(std::hash<std::string>()(all));
    // Many servers start at once. The lock makes one of them compile while the others wait.
    const int lock = open((stem + ".lock").c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0666);
    flock(lock, LOCK_EX);
    program->library = stem + ".so";
    if (access(program->library.c_str(), F_OK) != 0) {
        std::ofstream(stem + ".cpp") << program->source;
        const std::string command = COMPILER + hooks + " -std=c++17 -O2 -shared -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing "
            "-U_FORTIFY_SOURCE -fsanitize=alignment -fsanitize-undefined-trap-on-error -include '" SHIM "/instructions.h' '" +
            stem + ".cpp' -o '" + stem + ".new' 2>'" + stem + ".log'";
        if (system(command.c_str()) == 0) rename((stem + ".new").c_str(), program->library.c_str());
        program->log = read(stem + ".log");
    }
    close(lock);
    return access(program->library.c_str(), F_OK) == 0 ? 0 : 6;
}

int nvrtcGetProgramLogSize(Program *program, size_t *size) { return give_size(program->log, size); }
int nvrtcGetProgramLog(Program *program, char *out) { return give(program->log, out); }
int nvrtcGetCUBINSize(Program *program, size_t *size) { return give_size(program->library, size); }
int nvrtcGetCUBIN(Program *program, char *out) { return give(program->library, out); }
int nvrtcDestroyProgram(Program **program) { return delete *program, 0; }
}
