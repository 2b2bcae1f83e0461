/* Turns the arguments of a kernel into C, through converters for the "O&" of PyArg_ParseTuple.
 *
 * A converter that has succeeded holds a buffer. If a later argument fails, Python calls it again
 * with NULL to release that. Otherwise the kernel must call `finish`.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdint.h>
#include <string.h>

/* A C-contiguous array of int64. */
typedef struct {
    Py_buffer buffer;
    int64_t *values; /* NULL for None */
    int64_t count;
} Numbers;

static int parse_numbers(PyObject *object, Numbers *numbers, int flags)
{
    Py_buffer *buffer = &numbers->buffer;
    if (object == NULL) {
        PyBuffer_Release(buffer);
        return 0;
    }
    if (PyObject_GetBuffer(object, buffer, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) {
        return 0;
    }
    /* NumPy puts a character before these letters if an array is unaligned or byte-swapped. */
    int is_signed = strcmp(buffer->format, "l") == 0 || strcmp(buffer->format, "q") == 0;
    if (!is_signed || buffer->itemsize != sizeof(int64_t)) {
        PyBuffer_Release(buffer);
        PyErr_SetString(PyExc_TypeError, "The numbers must be aligned and of int64.");
        return 0;
    }
    numbers->values = buffer->buf;
    numbers->count = buffer->len / buffer->itemsize;
    return Py_CLEANUP_SUPPORTED;
}

static int as_numbers(PyObject *object, void *numbers)
{
    return parse_numbers(object, numbers, PyBUF_SIMPLE);
}

static int as_writable_numbers(PyObject *object, void *numbers)
{
    return parse_numbers(object, numbers, PyBUF_WRITABLE);
}

static int as_numbers_or_none(PyObject *object, void *numbers)
{
    if (object == Py_None) {
        memset(numbers, 0, sizeof(Numbers));
        return 1;
    }
    return as_numbers(object, numbers);
}

/* Release the buffers in a list that ends with NULL. Return None, or raise `problem` if it is set. */
static PyObject *finish(const char *problem, Py_buffer *buffers[])
{
    for (; *buffers != NULL; buffers++) {
        PyBuffer_Release(*buffers);
    }
    if (problem != NULL) {
        PyErr_SetString(PyExc_IndexError, problem);
        return NULL;
    }
    return Py_NewRef(Py_None);
}
