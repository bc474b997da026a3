// The exact product of two numbers.
module dot_multiply #(
    parameter X_EXP = 5,
    parameter X_DIGITS = 11,
    parameter Y_EXP = 5,
    parameter Y_DIGITS = 11,
    parameter EXP = 6
) (
    input  wire [X_EXP+X_DIGITS+3:0]        x,
    input  wire [Y_EXP+Y_DIGITS+3:0]        y,
    output wire [EXP+X_DIGITS+Y_DIGITS+3:0] product
);
  wire x_nan, x_inf, x_zero, x_sign, y_nan, y_inf, y_zero, y_sign;
  wire [X_EXP-1:0]    x_exponent;
  wire [Y_EXP-1:0]    y_exponent;
  wire [X_DIGITS-1:0] x_significand;
  wire [Y_DIGITS-1:0] y_significand;
  assign {x_nan, x_inf, x_zero, x_sign, x_exponent, x_significand} = x;
  assign {y_nan, y_inf, y_zero, y_sign, y_exponent, y_significand} = y;

  wire infinite = x_inf || y_inf;
  wire zero = x_zero || y_zero;
  wire nan = x_nan || y_nan || (infinite && zero);
  wire [EXP-1:0]               exponent = x_exponent + y_exponent;
  wire [X_DIGITS+Y_DIGITS-1:0] significand = x_significand * y_significand;

  assign product = {nan, infinite, zero, x_sign ^ y_sign, exponent, significand};
endmodule
