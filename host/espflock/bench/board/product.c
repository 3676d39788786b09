/* The baseline in C. It is called as a viper function is: the fourth parameter points to the arguments. */

struct arguments {
    const signed char *weights;
    const short *x;
    int *out;
    int rows, columns;
};

void product(void *function, int positional, int keywords, const struct arguments *arguments) {
    struct arguments a = *arguments;
    for (int row = 0; row < a.rows; row++) {
        int total = 0;
        for (int column = 0; column < a.columns; column++)
            total += a.weights[row * a.columns + column] * a.x[column];
        a.out[row] = total;
    }
}
